fn main() -> std::process::ExitCode {
    pts::cli::pts::main()
}
