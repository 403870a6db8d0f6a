#!/usr/bin/env bash
# Runs the crate's tests on AVX-512 without the hardware: Bochs emulates a Skylake-X and boots
# Debian's cloud kernel into them. QEMU does not emulate AVX-512.

# shellcheck source=common.sh
source "$(dirname "$0")/common.sh"

target=x86_64-unknown-linux-gnu
isolinux=/usr/lib/ISOLINUX/isolinux.bin
ldlinux=/usr/lib/syslinux/modules/bios/ldlinux.c32
bios=/usr/share/bochs/BIOS-bochs-latest
vga_bios=/usr/share/vgabios/vgabios.bin
limit_seconds=900

require bochs=bochs /usr/lib/x86_64-linux-gnu/bochs/plugins/libbx_term_gui.so=bochs-term \
    "$bios=bochsbios" "$vga_bios=vgabios" "$isolinux=isolinux" "$ldlinux=syslinux-common" \
    xorriso=xorriso cpio=cpio apt-get=apt

cache=$(cache_folder avx512)
scratch=$(mktemp -d "$cache/run.XXXXXX")
trap 'rm -rf "$scratch"' EXIT

fetch_kernel() {
    local package
    package=$(apt-cache depends linux-image-cloud-amd64 | awk '/Depends: linux-image/ { print $2 }') || true
    [[ -n $package ]] || fail "apt does not know Debian's linux-image-cloud-amd64: run apt-get update"
    (cd "$scratch" && apt-get download -qq -o APT::Sandbox::User="$(id -un)" "$package")
    dpkg-deb --fsys-tarfile "$scratch"/*.deb | tar -xO --wildcards './boot/vmlinuz-*' >"$scratch/vmlinuz"
    mv "$scratch/vmlinuz" "$cache/vmlinuz"
}

# The guest has no C library, so everything in it is linked statically.
build_initramfs() {
    local root=$scratch/root static=(-C target-feature=+crt-static -C strip=symbols)
    mkdir -p "$root/tests"
    RUSTFLAGS="${static[*]}" cargo test -p offramp-simd --test '*' --release --no-run \
        --target "$target" --target-dir "$cache/build" --message-format json-render-diagnostics |
        grep -o '"executable":"[^"]*"' | cut -d '"' -f 4 | xargs -d '\n' cp -t "$root/tests"
    rustc --edition 2024 -O "${static[@]}" --target "$target" -o "$root/init" emulate/avx512-init.rs
    (cd "$root" && find . | cpio --quiet -o -H newc) >"$scratch/cd/initrd"
}

build_cd() {
    cp "$cache/vmlinuz" "$isolinux" "$ldlinux" "$scratch/cd"
    # Linux turns AVX off when it sees the sizes that Bochs reports for compacted XSAVE areas.
    cat >"$scratch/cd/isolinux.cfg" <<END
default tests
label tests
  kernel vmlinuz
  append initrd=initrd console=ttyS0,115200 quiet nokaslr mitigations=off cryptomgr.notests noxsaves clearcpuid=xsavec
END
    xorriso -report_about sorry -as mkisofs -quiet -o "$scratch/cd.iso" \
        -b isolinux.bin -no-emul-boot -boot-load-size 4 -boot-info-table "$scratch/cd"
}

boot() {
    cat >"$scratch/bochsrc" <<END
cpu: model=corei7_skylake_x, ips=200000000, reset_on_triple_fault=0
megs: 512
clock: sync=none
romimage: file=$bios
vgaromimage: file=$vga_bios
ata0-master: type=cdrom, path=cd.iso, status=inserted
boot: cdrom
com1: enabled=1, mode=file, dev=serial.log
display_library: term
speaker: enabled=0
sound: driver=dummy
panic: action=fatal
log: bochs.log
END
    # Debian's build starts in its debugger, and exits with 1 even after a clean power-off.
    printf 'continue\nquit\n' >"$scratch/debugger"
    touch "$scratch/serial.log" "$scratch/bochs.log"
    (cd "$scratch" && TERM=vt100 timeout --foreground -s KILL "$limit_seconds" \
        bochs -q -f bochsrc -rc debugger </dev/null >screen.log 2>&1) || true
}

mkdir "$scratch/cd"
[[ -s $cache/vmlinuz ]] || fetch_kernel
build_initramfs
build_cd
boot

cat "$scratch/serial.log"
if ! grep -q 'guest verdict' "$scratch/serial.log"; then
    tail -n 20 "$scratch/screen.log" "$scratch/bochs.log" >&2
    fail "the guest crashed, or did not finish within $limit_seconds seconds"
fi
grep -q 'guest verdict: passed' "$scratch/serial.log" || fail "the tests failed"
require_executed avx512 "$scratch/serial.log"
