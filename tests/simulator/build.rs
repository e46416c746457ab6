//! Once this library is loaded, its soname makes the loader give it out as the driver.

fn main() {
    println!("cargo::rustc-cdylib-link-arg=-Wl,-soname,libcuda.so.1");
}
