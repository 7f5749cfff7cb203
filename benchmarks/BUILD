load("//tools:rules.bzl", "COPTS")

filegroup(
    name = "scripts",
    srcs = glob(["*.py"]),
    visibility = ["//:__pkg__"],
)

cc_binary(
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
    visibility = ["//:__pkg__"],
    deps = [
        "//:lacuna",
        "@lacuna_env//:benchmark",
    ] + select({
        "//tools:cuda": ["@lacuna_cuda//:runtime"],
        "//conditions:default": [],
    }),
)
