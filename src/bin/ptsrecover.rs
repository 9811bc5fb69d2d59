fn main() -> std::process::ExitCode {
    pts::cli::ptsrecover::main()
}
