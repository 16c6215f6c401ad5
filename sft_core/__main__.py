from sft_core.cli import main

main()
