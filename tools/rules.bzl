"""How Lacuna's C++ and CUDA files are compiled."""

load("@bazel_tools//tools/cpp:toolchain_utils.bzl", "find_cpp_toolchain", "use_cpp_toolchain")
load("@lacuna_gpus//:gpus.bzl", "BLACKWELL")

_CUDA_ON = Label("//tools:cuda")
_HOPPER = Label("//tools:hopper")
_PRECOMPILE = Label("//tools:precompile")
_STRICT = Label("//tools:strict")

COPTS = ["-std=c++20", "-Wall", "-Wextra", "-Wshadow"] + select({
    _STRICT: ["-Werror"],
    "//conditions:default": [],
})

# Without this, position-independent code inlines no function that another file can call.
LIBRARY_COPTS = COPTS + ["-fno-semantic-interposition"]

# These test __CUDA_ARCH__.
_HAVE_HOPPER_CODE = [
    "decoding.cu",
    "few_rows.cu",
    "formulas.cu",
    "heads.cu",
    "indexer_loss.cu",
    "listed_keys.cu",
    "listed_products.cu",
    "norm.cu",
    "optimizers.cu",
    "reduce.cu",
    "repair.cu",
    "staged_biases.cu",
    "tensor_kernels.cu",
    "windows.cu",
]

# A user's function is linked into their kernels while the program runs: see sparse/attention/cuda/linked.cuh.
_LINKABLE = [
    "choice.cu",
    "gathered_sm90.cu",
    "one_pass_sm90.cu",
    "pattern_rows.cu",
    "repair.cu",
    "selection_rows.cu",
    "tiles16.cu",
    "tiles32.cu",
    "tiles64_general_sm90.cu",
    "tiles_float32.cu",
    "windows.cu",
]

def _architectures(name, hopper_only):
    """Machine code for Ampere, Hopper and Blackwell, and PTX that the driver compiles for later GPUs."""
    hopper = ["-gencode=arch=compute_90a,code=sm_90a"]
    if name.endswith("_sm90.cu"):
        return hopper

    # One PTX serves them all, which spares much of the time.
    codes = ["sm_90"] if hopper_only else ["sm_80", "sm_90", "compute_80"] + BLACKWELL
    if name in _HAVE_HOPPER_CODE:
        return hopper + ["-gencode=arch=compute_80,code=" + code for code in codes if code != "sm_90"]
    return ["-gencode=arch=compute_80,code=" + code for code in codes]

def _nvcc(ctx):
    context = cc_common.merge_compilation_contexts(
        compilation_contexts = [dep[CcInfo].compilation_context for dep in ctx.attr.deps],
    )
    toolchain = find_cpp_toolchain(ctx)

    def compile(source, path, mode, options, inputs = []):
        output = ctx.actions.declare_file("_%s/%s" % (ctx.label.name, path))
        unused = ctx.actions.declare_file(output.basename + ".unused", sibling = output)
        headers = ctx.actions.declare_file(output.basename + ".headers", sibling = output)
        ctx.actions.write(headers, ctx.actions.args().add_all(context.headers).set_param_file_format("multiline"))
        args = ctx.actions.args()
        args.add_all([mode, source, "-o", output, "-ccbin", toolchain.compiler_executable])
        args.add_all(["-std=c++20", "-O3", "-DNDEBUG", "--expt-relaxed-constexpr", "-Xcompiler=-fPIC,-Wall"])
        args.add_all(options + ctx.attr.options)
        args.add_all(context.includes, format_each = "-I%s")
        args.add_all(context.system_includes, before_each = "-isystem")
        ctx.actions.run(
            executable = ctx.file._wrapper,
            arguments = [ctx.file._nvcc.path, headers.path, unused.path, args],
            inputs = depset([source, headers, ctx.file._nvcc] + inputs, transitive = [context.headers, toolchain.all_files]),
            outputs = [output, unused],
            unused_inputs_list = unused,
            use_default_shell_env = True,
            mnemonic = "Nvcc",
            progress_message = "Compiling " + source.short_path,
        )
        return output

    objects, linkable = [], []
    for source in ctx.files.srcs:
        architectures = _architectures(source.basename, ctx.attr.hopper_only)
        folder = "hopper" if architectures == _architectures(source.basename, True) else "all"
        options, code = list(architectures), []
        if any([option.endswith("sm_120") for option in architectures]):
            # It holds fewer threads than some launch bounds ask for. ptxas rightly ignores those, but warns of each.
            options.append("-Xptxas=--disable-warnings")
        if source.basename in _LINKABLE:
            target = "90a" if source.basename.endswith("_sm90.cu") else "80"
            linked = ["-rdc=true", "-DLACUNA_LINKED", "-gencode=arch=compute_%s,code=lto_%s" % (target, target)]
            code = [compile(source, source.basename + ".ltoir", "-ltoir", linked)]
            options.append('-DLACUNA_LINKABLE_CODE="%s"' % code[0].path)
            linkable += code
        objects.append(compile(source, "%s/%s.pic.o" % (folder, source.basename), "-c", options, code))
    return [DefaultInfo(files = depset(objects)), OutputGroupInfo(linkable = depset(linkable))]

_cuda_objects = rule(
    _nvcc,
    attrs = {
        "deps": attr.label_list(providers = [CcInfo]),
        "hopper_only": attr.bool(),
        "options": attr.string_list(),
        "srcs": attr.label_list(allow_files = [".cu"]),
        "_cc_toolchain": attr.label(default = "@bazel_tools//tools/cpp:current_cc_toolchain"),
        "_nvcc": attr.label(default = "@lacuna_cuda//:nvcc", allow_single_file = True),
        "_wrapper": attr.label(default = Label("//tools:compile_cuda.sh"), allow_single_file = True),
    },
    toolchains = use_cpp_toolchain(),
)

def _if_precompiled(values):
    return select({_PRECOMPILE: values, "//conditions:default": []})

def lacuna_library(name, copts = [], **kwargs):
    """A cc_library that starts from the precompiled standard headers, unless it has options that they were not made with."""
    native.cc_library(
        name = name,
        local_defines = ["HWY_HEADER_ONLY"],
        copts = LIBRARY_COPTS + (copts or _if_precompiled(["-include", "tools/standard_library.h"])),
        additional_compiler_inputs = [] if copts else _if_precompiled([Label("//tools:standard_library")]),
        **kwargs
    )

def _part(prefix, folder, public, below, visibility, deps, cuda_deps, kernel_copts):
    """The targets of a folder, or of one of its rooms. `below` has the prefixes of the targets that it may use."""
    include_prefix = "lacuna/" + native.package_name()

    def files(*patterns):
        return native.glob([folder + pattern for pattern in patterns])

    def host_files(suffix):
        if not folder:
            return files("*" + suffix, "detail/*" + suffix)
        return native.glob([folder + "**/*" + suffix], exclude = [folder + "cpu/**", folder + "cuda/**"])

    def header_library(name, hdrs, own_deps, **kwargs):
        native.cc_library(
            name = prefix + name,
            hdrs = hdrs,
            include_prefix = include_prefix,
            deps = own_deps + [lower + name for lower in below],
            visibility = visibility,
            **kwargs
        )

    headers = ":" + prefix + "headers"
    header_library("headers", public + host_files(".h"), [])

    # Highway includes a kernel's source file once per instruction set, so those count as headers too.
    header_library("cpu_headers", files("cpu/*.h", "cpu/*.cc"), [headers])
    header_library("cuda_headers", files("cuda/**/*.h", "cuda/**/*.cuh"), [headers, "@lacuna_cuda//:runtime"], tags = ["manual"])
    _cuda_objects(
        name = prefix + "cuda_objects",
        srcs = files("cuda/**/*.cu"),
        hopper_only = select({_HOPPER: True, "//conditions:default": False}),
        options = select({_STRICT: ["-Werror=all-warnings"], "//conditions:default": []}),
        deps = [prefix + "cuda_headers"] + cuda_deps,
        tags = ["manual"],
        visibility = ["//tests/nvrtc:__pkg__"],
    )
    absent = files("cuda/absent.cc")
    launchers = [file for file in files("cuda/**/*.cc") if file not in absent]
    lacuna_library(
        name = prefix + "gpu",
        srcs = select({
            _CUDA_ON: launchers + ([prefix + "cuda_objects"] if files("cuda/**/*.cu") else []),
            "//conditions:default": absent,
        }),
        deps = select({_CUDA_ON: [prefix + "cuda_headers"], "//conditions:default": [headers]}),
        alwayslink = True,
        linkstatic = True,
        visibility = ["//:__pkg__"],
    )
    lacuna_library(
        name = prefix + "cpu",
        srcs = files("cpu/*.cc"),
        copts = kernel_copts,
        deps = [prefix + "cpu_headers"] + deps,
        alwayslink = True,
        linkstatic = True,
    )
    lacuna_library(
        name = prefix + native.package_name(),
        srcs = host_files(".cc"),
        deps = [prefix + "cpu"],
        alwayslink = True,
        linkstatic = True,
        visibility = ["//:__pkg__"],
    )

def lacuna_folder(name, users, layers = [], rooms = {}, deps = [], cuda_deps = [], kernel_copts = []):
    """Builds one folder of the library, with the GPU back end chosen at link time.

    The folder's own headers are public; those in its subfolders are not. Only a build with CUDA links what is
    under cuda/, and one without links cuda/absent.cc if there is one.

    Args:
      name: the folder's name.
      users: the folders that may use it.
      layers: the folders that it uses.
      rooms: its subjects, lowest first, each with the public headers that it implements. A room is a subfolder that
        is laid out as a folder is, and can include only from itself and the rooms below. "" is the folder itself.
      deps: the third-party libraries of its C++ files.
      cuda_deps: those of its CUDA files.
      kernel_copts: further compiler options for cpu/*.cc.
    """
    visibility = ["//:__pkg__"] + ["//%s:__pkg__" % user for user in users]
    header_readers = ["//:__pkg__", "//benchmarks/ops:__pkg__", "//tests:__pkg__"]
    native.filegroup(name = "public_headers", srcs = native.glob(["*.h"]), visibility = header_readers)
    native.filegroup(name = "sources", srcs = native.glob(["**/*.cc", "**/*.h"]), visibility = ["//:__pkg__", "//examples:__pkg__"])
    below = ["//%s:" % layer for layer in layers]
    if not rooms:
        _part("", "", [], below, visibility, deps, cuda_deps, kernel_copts)
        return
    for room, public in rooms.items():
        _part(room + "_", room + "/" if room else "", public, below, None, deps, cuda_deps, kernel_copts)
        below = [":%s_" % room]
    for target in ["headers", "cpu_headers", "cuda_headers", "gpu", name]:
        native.cc_library(
            name = target,
            deps = [":%s_%s" % (room, target) for room in rooms],
            tags = ["manual"],
            visibility = visibility + ["//tests/nvrtc:__pkg__"],
        )

def lacuna_program(name, srcs = [], deps = [], copts = COPTS, is_test = False, **kwargs):
    """A program with the library linked in, and `name.bundled`, which is the same code beside liblacuna.so.

    Args:
      name: the program's name.
      srcs: its files.
      deps: what it needs beside Lacuna. They depend on //:headers, not on //:lacuna.
      copts: compiler options.
      is_test: whether it is a cc_test rather than a cc_binary.
      **kwargs: for that rule.
    """
    code = name + "_code"
    testonly = kwargs.get("testonly", is_test)
    native.cc_library(
        name = code,
        testonly = testonly,
        srcs = srcs,
        copts = copts,
        tags = kwargs.get("tags", []),
        deps = deps + ["//:headers"],
        alwayslink = True,
        linkstatic = True,
    )
    (native.cc_test if is_test else native.cc_binary)(name = name, deps = [code, "//:lacuna"], **kwargs)
    native.cc_binary(
        name = name + ".bundled",
        testonly = testonly,
        deps = [code, "//:shared"],
        tags = ["manual"],
        visibility = ["//:__pkg__"],
    )
