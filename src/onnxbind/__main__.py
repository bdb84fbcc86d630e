"""`python -m onnxbind`."""

from onnxbind.cli import main

if __name__ == "__main__":
    main()
