"""`python -m armlet.tools` is the `armlet` command."""

from armlet.tools.cli import main

if __name__ == "__main__":
    main()
