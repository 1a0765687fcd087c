"""The main program of a job's process. Its argument is the descriptor that leads to its parent."""

import sys
from multiprocessing.connection import Connection

from benchmarks.gpu_check.job import serve

if __name__ == "__main__":
    serve(Connection(int(sys.argv[1])))
