//! Name lookups in a statically linked binary.

use std::ffi::{c_char, c_int};

unsafe extern "C" {
    fn __nss_configure_lookup(database: *const c_char, services: *const c_char) -> c_int;
}

/// Keeps glibc from loading the plug-ins that the machine's `nsswitch.conf` names. They are built for
/// the machine's glibc, and can crash the one in this binary.
pub fn use_built_in_services() {
    for (database, services) in [(c"hosts", c"files dns"), (c"passwd", c"files")] {
        // SAFETY: both are C strings that last as long as the program, and no lookup has started yet.
        unsafe { __nss_configure_lookup(database.as_ptr(), services.as_ptr()) };
    }
}
