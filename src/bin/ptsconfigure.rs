fn main() -> std::process::ExitCode {
    pts::cli::ptsconfigure::main()
}
