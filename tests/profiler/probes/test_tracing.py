"""What sampled tracing leaves out."""

from tests.support.programs import python


def test_what_an_import_allocates_is_not_traced_and_the_same_work_afterwards_is(tmp_path):
    (tmp_path / "library.py").write_text("import __main__\nTABLE = __main__.work()")
    source = """
        import sys, tracemalloc
        from memwatch.probes import tracing
        tracing._AFTER_IMPORT_SECONDS, tracing._IN_IMPORT_SECONDS = 1e9, 0
        tracer = tracing.Tracer(has_own_thread=False)
        tracer.switch("sample")

        def work():
            tracer.burst()
            return bytes([1]) * (4 << 20)

        sys.path.insert(0, sys.argv[1])
        import library
        tracing._AFTER_IMPORT_SECONDS = 0
        print([tracemalloc.get_object_traceback(x) is not None for x in (library.TABLE, work())])
    """
    assert python(source, tmp_path).stdout == "[False, True]\n"
