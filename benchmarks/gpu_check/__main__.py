"""`scripts/gpu-check` builds the provider, and then runs this."""

from benchmarks.gpu_check.command import check_everything

if __name__ == "__main__":
    check_everything()
