"""The entry point, which also exists in a bare install of the client."""

import sys


def main() -> int:
    try:
        from holdlight_trainer import cli
    except ModuleNotFoundError as error:
        print(f"holdlight-train: {error.name} is missing: install the [trainer] extra", file=sys.stderr)
        return 2
    return cli.main()


if __name__ == "__main__":
    sys.exit(main())
