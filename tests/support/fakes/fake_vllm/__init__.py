"""A fake vLLM for tests, the soak and benchmarks: the real wire shapes and shutdown faults, with no model.

Like an engine on a GPU it never repeats itself, unless it is asked to. `oracle.py` judges its answers all the same.
`dialects.py` makes it SGLang or llama-server.

Run it as `python THIS_FOLDER --port P`. It needs only the standard library. `faults.py` lists what each signal does.
"""
