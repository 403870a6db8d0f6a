//! The shared library that the Rust tests load. It forwards every call to the double inside the test
//! binary, so that tests and driver see one state.

use std::sync::OnceLock;

#[macro_use]
#[path = "src/symbols.rs"]
mod symbols;

use symbols::UniqueId;

macro_rules! forward {
    ($($name:ident($($argument:ident: $type:ty),*) -> $result:ty;)*) => {
        $(
            #[unsafe(no_mangle)]
            unsafe extern "C" fn $name($($argument: $type),*) -> $result {
                // SAFETY: the arguments are passed on unchanged.
                unsafe { (TABLE.wait().$name)($($argument),*) }
            }
        )*
    };
}
with_symbols!(forward);

static TABLE: OnceLock<&symbols::Table> = OnceLock::new();

#[unsafe(no_mangle)]
extern "C" fn connect_double(table: &'static symbols::Table) {
    TABLE.get_or_init(|| table);
}
