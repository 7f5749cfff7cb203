"""How Lacuna's C++ and CUDA files are compiled."""

load("@bazel_tools//tools/cpp:toolchain_utils.bzl", "find_cpp_toolchain", "use_cpp_toolchain")

_CUDA_ON = Label("//tools:cuda")
_STRICT = Label("//tools:strict")

COPTS = ["-std=c++20", "-Wall", "-Wextra", "-Wshadow"] + select({
    _STRICT: ["-Werror"],
    "//conditions:default": [],
})

def _architectures(name):
    """Machine code for Ampere and Hopper, and PTX that the driver compiles for later GPUs."""
    hopper = ["-gencode=arch=compute_90a,code=sm_90a"]
    if name.endswith("_sm90.cu"):
        return hopper
    if name == "listed_products.cu":  # It tests __CUDA_ARCH__.
        return hopper + ["-gencode=arch=compute_80,code=[sm_80,compute_80]"]

    # One PTX serves both, which spares a third of the time.
    return ["-gencode=arch=compute_80,code=[sm_80,sm_90,compute_80]"]

def _nvcc(ctx):
    context = cc_common.merge_compilation_contexts(
        compilation_contexts = [dep[CcInfo].compilation_context for dep in ctx.attr.deps],
    )
    toolchain = find_cpp_toolchain(ctx)
    objects = []
    for source in ctx.files.srcs:
        output = ctx.actions.declare_file("_cuda_objects/%s.pic.o" % source.basename)
        unused = ctx.actions.declare_file(output.basename + ".unused", sibling = output)
        headers = ctx.actions.declare_file(output.basename + ".headers", sibling = output)
        ctx.actions.write(headers, ctx.actions.args().add_all(context.headers).set_param_file_format("multiline"))
        args = ctx.actions.args()
        args.add_all(["-c", source, "-o", output, "-ccbin", toolchain.compiler_executable])
        args.add_all(["-std=c++20", "-O3", "-DNDEBUG", "--expt-relaxed-constexpr", "-Xcompiler=-fPIC,-Wall"])
        args.add_all(_architectures(source.basename))
        args.add_all(ctx.attr.options)
        args.add_all(context.includes, format_each = "-I%s")
        args.add_all(context.system_includes, before_each = "-isystem")
        ctx.actions.run(
            executable = ctx.file._wrapper,
            arguments = [ctx.file._nvcc.path, headers.path, unused.path, args],
            inputs = depset([source, headers, ctx.file._nvcc], transitive = [context.headers, toolchain.all_files]),
            outputs = [output, unused],
            unused_inputs_list = unused,
            use_default_shell_env = True,
            mnemonic = "Nvcc",
            progress_message = "Compiling " + source.short_path,
        )
        objects.append(output)
    return DefaultInfo(files = depset(objects))

_cuda_objects = rule(
    _nvcc,
    attrs = {
        "deps": attr.label_list(providers = [CcInfo]),
        "options": attr.string_list(),
        "srcs": attr.label_list(allow_files = [".cu"]),
        "_cc_toolchain": attr.label(default = "@bazel_tools//tools/cpp:current_cc_toolchain"),
        "_nvcc": attr.label(default = "@lacuna_cuda//:nvcc", allow_single_file = True),
        "_wrapper": attr.label(default = Label("//tools:compile_cuda.sh"), allow_single_file = True),
    },
    toolchains = use_cpp_toolchain(),
)

def lacuna_folder(name, users, layers = [], deps = [], cuda_deps = [], copts = []):
    """Builds one folder of the library, with the GPU back end chosen at link time.

    The folder's own headers are public; those in detail/, cpu/ and cuda/ are not. A build with CUDA links
    cuda/*.cc and cuda/*.cu, and one without links cuda/absent.cc in their place.

    Args:
      name: the folder's name.
      users: the folders that may use it.
      layers: the folders that it uses.
      deps: the third-party libraries of its C++ files.
      cuda_deps: those of its CUDA files.
      copts: further compiler options.
    """
    visibility = ["//:__pkg__"] + ["//%s:__pkg__" % user for user in users]
    prefix = "lacuna/" + name
    native.filegroup(name = "public_headers", srcs = native.glob(["*.h"]), visibility = ["//:__pkg__", "//tests:__pkg__"])
    native.filegroup(name = "sources", srcs = native.glob(["**/*.cc", "**/*.h"]), visibility = ["//examples:__pkg__"])
    native.cc_library(
        name = "headers",
        hdrs = native.glob(["*.h", "detail/*.h"]),
        include_prefix = prefix,
        deps = ["//%s:headers" % layer for layer in layers],
        visibility = visibility,
    )

    # Highway includes a kernel's source file once per instruction set, so those count as headers too.
    native.cc_library(
        name = "cpu_headers",
        hdrs = native.glob(["cpu/*.h", "cpu/*.cc"]),
        include_prefix = prefix,
        deps = [":headers"] + ["//%s:cpu_headers" % layer for layer in layers],
        visibility = visibility,
    )
    native.cc_library(
        name = "cuda_headers",
        hdrs = native.glob(["cuda/*.h", "cuda/*.cuh"]),
        include_prefix = prefix,
        deps = [":headers", "@lacuna_cuda//:runtime"] + ["//%s:cuda_headers" % layer for layer in layers],
        tags = ["manual"],
        visibility = visibility,
    )
    _cuda_objects(
        name = "cuda_objects",
        srcs = native.glob(["cuda/*.cu"]),
        options = select({_STRICT: ["-Werror=all-warnings"], "//conditions:default": []}),
        deps = [":cuda_headers"] + cuda_deps,
        tags = ["manual"],
    )
    absent = native.glob(["cuda/absent.cc"])
    native.cc_library(
        name = "gpu",
        srcs = select({
            _CUDA_ON: native.glob(["cuda/*.cc"], exclude = absent) + ([":cuda_objects"] if native.glob(["cuda/*.cu"]) else []),
            "//conditions:default": absent,
        }),
        copts = COPTS,
        deps = select({_CUDA_ON: [":cuda_headers"], "//conditions:default": [":headers"]}),
        alwayslink = True,
        linkstatic = True,
        visibility = ["//:__pkg__"],
    )
    native.cc_library(
        name = name,
        srcs = native.glob(["*.cc", "detail/*.cc", "cpu/*.cc"]),
        # Without this, position-independent code inlines no function that another file can call.
        copts = COPTS + ["-fno-semantic-interposition"] + copts,
        deps = [":cpu_headers"] + deps,
        alwayslink = True,
        linkstatic = True,
        visibility = ["//:__pkg__"],
    )
