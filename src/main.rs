fn main() -> std::process::ExitCode {
    weightfs::cli::main()
}
