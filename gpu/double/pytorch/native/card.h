// What the C++ half needs of the machine. `gpu/double/src/control.rs` defines and describes these.
#pragma once

#include <cstddef>

extern "C" {
struct CardAccess {
  const void* address;
  size_t bytes;
  bool writes;
};

void* card_locate(const void* address, size_t bytes);
void card_begin_kernel(int device, void* stream);
void card_end_kernel(int device, void* stream, const char* name, double operations,
                     const CardAccess* accesses, size_t count);
bool card_skips_matmuls();
size_t card_size_bytes();
int card_lacks(const char* function);
}
