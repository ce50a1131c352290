from yatta._cli import main

main(prog_name="yatta")
