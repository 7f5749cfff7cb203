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
    ]) + select({
        "//tools:cuda": [],
        "//conditions:default": ["cuda/absent.cc"],
    }),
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
