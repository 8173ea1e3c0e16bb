"""`python -m rlmetrics` is the command `rlmetrics`."""

from rlmetrics._cli import main

if __name__ == "__main__":
    main(prog_name="rlmetrics")
