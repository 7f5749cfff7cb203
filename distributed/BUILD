load("//tools:rules.bzl", "COPTS")

# Every target is manual, so that //... neither fetches nor links MPI.

cc_library(
    name = "headers",
    hdrs = glob([
        "*.h",
        "detail/*.h",
    ]),
    include_prefix = "lacuna/distributed",
    tags = ["manual"],
    visibility = ["//:__subpackages__"],
    deps = ["//:headers"],
)

# NCCL is looked for in the CUDA toolkit's folder, and then where the compiler looks.
cc_library(
    name = "nccl",
    srcs = ["cuda/nccl_transport.cc"],
    copts = COPTS,
    linkopts = ["-lnccl"],
    linkstatic = True,
    tags = ["manual"],
    visibility = ["//tests/distributed:__pkg__"],
    deps = [
        ":headers",
        "@lacuna_cuda//:runtime",
    ],
    alwayslink = True,
)

# Without Lacuna itself, for programs that choose how to link that.
cc_library(
    name = "code",
    srcs = glob([
        "*.cc",
        "detail/*.cc",
    ]),
    copts = COPTS,
    linkstatic = True,
    tags = ["manual"],
    visibility = ["//:__subpackages__"],
    deps = [
        ":headers",
        "@lacuna_mpi//:mpi",
    ] + select({
        "//tools:cuda": [":nccl"],
        "//conditions:default": [],
    }),
    alwayslink = True,
)

cc_library(
    name = "distributed",
    tags = ["manual"],
    visibility = ["//visibility:public"],
    deps = [
        ":code",
        "//:lacuna",
    ],
)

cc_binary(
    name = "liblacuna_distributed.so",
    linkopts = [
        "-Wl,-soname,liblacuna_distributed.so",
        "-Wl,-z,defs",
        "-Wl,--exclude-libs,libcudart_static.a",
        # A RUNPATH gives way to LD_LIBRARY_PATH, by which a cluster offers its own MPI.
        "-Wl,--enable-new-dtags,-rpath,$$ORIGIN",
    ],
    linkshared = True,
    tags = ["manual"],
    deps = [
        ":code",
        "//:shared",
    ],
)

# ./bazelw run //distributed:install -- DIR
sh_binary(
    name = "install",
    srcs = ["install.sh"],
    data = glob([
        "*.h",
        "package/*",
    ]) + [":liblacuna_distributed.so"],
    tags = ["manual"],
)
