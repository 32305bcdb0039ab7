"""What a call has to compile, seen in a process that no other test has warmed."""

from tests.support.child import run_child


def test_new_sizes_compile_nothing():
    run_child("""
        from pydnn.codegen.compile import compiler
        from pydnn.testing.data import generate
        from pydnn.testing.oracle import Oracle

        loaded, link = [], compiler.link
        compiler.link = lambda code, symbols: loaded.extend(symbols) or link(code, symbols)

        def kernels_loaded_for(T, MB, DIC):
            desc = pydnn.RnnDesc.from_sizes("lstm", T=T, MB=MB, SLC=9, DIC=DIC)
            data, before = generate(desc), len(loaded)
            outputs = pydnn.rnn_fwd_pd(desc, impl="jit").create().execute(**data.inputs)
            assert all(row.ok for row in Oracle(desc, data).check_outputs(outputs))
            return loaded[before:]

        assert kernels_loaded_for(50, 64, 128)
        for sizes in (1, 1, 5), (300, 7, 33), (2, 200, 150), (99, 1, 24), (99, 1, 300):
            assert not (kernels := kernels_loaded_for(*sizes)), (sizes, kernels)
    """)
