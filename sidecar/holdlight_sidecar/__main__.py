import sys

from holdlight_sidecar.cli.main import main

if __name__ == "__main__":
    sys.exit(main())
