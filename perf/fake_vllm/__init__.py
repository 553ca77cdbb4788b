"""A fake vLLM 0.35.0 for tests, the soak and benchmarks: the real wire shapes and shutdown faults, with no model.

Run it as `python perf/fake_vllm --port P`. It needs only the standard library. `faults.py` lists what each signal does.
"""
