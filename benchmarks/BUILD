load("//tools:rules.bzl", "COPTS", "lacuna_program")

filegroup(
    name = "scripts",
    srcs = glob(["*.py"]),
    visibility = ["//:__pkg__"],
)

lacuna_program(
    name = "benchmarks",
    srcs = glob([
        "*.cc",
        "*.h",
    ]) + select({
        "//tools:cuda": glob(
            ["cuda/*.cc"],
            exclude = ["cuda/absent.cc"],
        ),
        "//conditions:default": ["cuda/absent.cc"],
    }),
    copts = COPTS + ["-O1"],
    deps = [
        "@lacuna_env//:benchmark",
    ] + select({
        "//tools:cuda": ["@lacuna_cuda//:runtime"],
        "//conditions:default": [],
    }),
)
