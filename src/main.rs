#[global_allocator]
static ALLOCATOR: weightfs::sys::Allocator = weightfs::sys::Allocator;

fn main() -> std::process::ExitCode {
    weightfs::cli::main()
}
