fn main() -> std::process::ExitCode {
    pts::cli::ptsd::main()
}
