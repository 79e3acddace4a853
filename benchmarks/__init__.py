"""Speed and memory, beside other runtimes. Run each script as `python -m benchmarks.NAME`."""
