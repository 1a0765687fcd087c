"""`python -m onnxopt` is the `onnxopt` command."""

from onnxopt.cli import main

if __name__ == "__main__":
    main()
