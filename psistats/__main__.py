"""``python -m psistats``: each backend, whether it works here, and why not."""

import psistats
from psistats import backends


def main() -> None:
    print(f"psistats {psistats.__version__}")
    for name in backends.names():
        obstacle = backends.why_not(name)
        state = (
            f"unavailable: {obstacle}" if obstacle else f"works: {backends.load(name).describe()}"
        )
        print(f"{name:<8} {state}")


if __name__ == "__main__":
    main()
