import sys

from mindspeed_perf.cli import main

if __name__ == "__main__":
    sys.exit(main())
