"""The external repositories: the pinned conda-forge environment and the CUDA toolkit."""

def _link_existing(ctx, root, paths):
    for path in paths:
        source = ctx.path(root + "/" + path)
        if source.exists:
            ctx.symlink(source, path)

def _run(ctx, script, *arguments):
    ctx.read(script)  # So that an edit to it is noticed.
    result = ctx.execute([script] + list(arguments), timeout = 3600)
    if result.return_code != 0:
        fail("cannot prepare Lacuna's libraries: " + result.stderr)
    return result.stdout.strip()

def _environment(ctx):
    ctx.read(Label("//tools:build-packages.txt"))

    # LACUNA_ENV is unset when another project's Bazel is building Lacuna, not ./bazelw.
    root = ctx.os.environ.get("LACUNA_ENV") or _run(ctx, Label("//tools:environment.sh"), "build")

    # Only what Lacuna uses is linked, so that the environment's other headers never shadow the system's.
    headers = ["CLI", "benchmark", "cute", "cutlass", "dlpack", "gmock", "gtest", "hwy", "nlohmann", "oniguruma.h", "png.h", "pngconf.h", "pnglibconf.h", "zconf.h", "zlib.h"]
    _link_existing(ctx, root, ["include/" + name for name in headers])
    _link_existing(ctx, root, ["lib/" + name for name in [
        "libbenchmark.so.1",
        "libgmock.so.1.18.0",
        "libgtest.so.1.18.0",
        "libonig.a",
        "libpng16.a",
        "libstdc++.so.6",
        "libz.a",
    ]])
    ctx.symlink(Label("//tools:environment.BUILD"), "BUILD")

def _cuda_home(ctx):
    return ctx.os.environ.get("CUDA_HOME", "/usr/local/cuda")

def _cuda_toolkit(ctx):
    root = _cuda_home(ctx)
    if not ctx.path(root + "/bin/nvcc").exists:
        fail("--config=cuda needs the CUDA toolkit, but %s/bin/nvcc does not exist: set CUDA_HOME" % root)
    ctx.symlink(root + "/include", "include")

    # The version is there so that the disk cache never gives one compiler's kernels for another's.
    version = ctx.execute([root + "/bin/nvcc", "--version"]).stdout.strip().splitlines()[-1]
    ctx.file("nvcc", '#!/bin/sh\n# %s\nexec "%s/bin/nvcc" "$@"\n' % (version, root))
    ctx.template("BUILD", Label("//tools:cuda_toolkit.BUILD"), {"%{root}": root})

def _gpus(ctx):
    """Which of Blackwell's architectures the toolkit knows, if there is a toolkit."""
    known = ctx.execute([_cuda_home(ctx) + "/bin/nvcc", "--list-gpu-code"]).stdout.splitlines()
    ctx.file("gpus.bzl", "BLACKWELL = %r\n" % [code for code in ["sm_100", "sm_120"] if code in known])
    ctx.file("BUILD")

def _mpi(ctx):
    ctx.read(Label("//tools:mpi-packages.txt"))
    root = ctx.os.environ.get("LACUNA_MPI") or _run(ctx, Label("//tools:environment.sh"), "mpi")
    for path in ["include/mpi.h", "lib/libmpi.so"]:
        if not ctx.path(root + "/" + path).exists:
            fail("%s/%s does not exist: set LACUNA_MPI to the folder of an MPI, or unset it" % (root, path))
    headers = [path.basename for path in ctx.path(root + "/include").readdir() if path.basename.startswith("mpi")]
    _link_existing(ctx, root, ["include/" + name for name in headers])
    ctx.file("mpirun", '#!/bin/sh\nexec "%s/bin/mpirun" "$@"\n' % root)
    ctx.template("BUILD", Label("//tools:mpi.BUILD"), {"%{root}": root})

def _sentencepiece(ctx):
    ctx.read(Label("//tools:sentencepiece-packages.txt"))
    root = _run(ctx, Label("//tools:environment.sh"), "sentencepiece")
    trainer = "lib/libsentencepiece_train.so.0"

    # It needs parts of Abseil and Protobuf, and a newer libstdc++ than the system may have.
    loaded = [line.strip().partition(" ")[0] for line in ctx.execute(["ldd", root + "/" + trainer]).stdout.splitlines()]
    _link_existing(ctx, root, [trainer] + ["lib/" + name for name in loaded if name.startswith("lib") and "libgcc" not in name])
    _link_existing(ctx, root, ["include/sentencepiece_processor.h", "include/sentencepiece_trainer.h"])
    ctx.symlink(Label("//tools:sentencepiece.BUILD"), "BUILD")

def _stub(ctx):
    for path, text in ctx.attr.files.items():
        ctx.file(path, text)
        ctx.file(path.rpartition("/")[0] + "/BUILD" if "/" in path else "BUILD")

_environment_repository = repository_rule(_environment, environ = ["CC", "LACUNA_ENV"], local = True)
_cuda_toolkit_repository = repository_rule(_cuda_toolkit, environ = ["CUDA_HOME"], local = True)
_gpus_repository = repository_rule(_gpus, environ = ["CUDA_HOME"], local = True)
_mpi_repository = repository_rule(_mpi, environ = ["LACUNA_MPI"], local = True)
_sentencepiece_repository = repository_rule(_sentencepiece, local = True)
_stub_repository = repository_rule(_stub, attrs = {"files": attr.string_dict()})

def lacuna_repositories(name = "lacuna"):
    """Declares the libraries that Lacuna builds against."""
    _environment_repository(name = name + "_env")
    _cuda_toolkit_repository(name = name + "_cuda")
    _gpus_repository(name = name + "_gpus")
    _mpi_repository(name = name + "_mpi")  # Fetched only for //distributed.
    _sentencepiece_repository(name = name + "_sentencepiece")  # And this only for //examples:pretrain.

def _forward_to_native(rules):
    return "".join(["def %s(**kwargs):\n    native.%s(**kwargs)\n" % (rule, rule) for rule in rules])

# buildifier: disable=unnamed-macro
def offline_stubs():
    """Stands in for three repositories that Bazel's built-in files load, so that a build downloads nothing."""
    cc_rules = ["cc_binary", "cc_import", "cc_library", "cc_test", "cc_toolchain", "cc_toolchain_suite"]
    _stub_repository(name = "rules_cc", files = {"cc/defs.bzl": _forward_to_native(cc_rules)})
    _stub_repository(name = "rules_python", files = {"python/defs.bzl": _forward_to_native(["py_binary", "py_library", "py_test"])})
    _stub_repository(name = "bazel_skylib", files = {"bzl_library.bzl": "def bzl_library(**kwargs):\n    pass\n"})
