"""`python -m jaxcoda` is the `jaxcoda` command."""

from jaxcoda.cli import main

if __name__ == "__main__":
    main()
