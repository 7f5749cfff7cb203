load("//tools:rules.bzl", "COPTS")

exports_files(["compare.py"])

cc_binary(
    name = "benchmarks",
    srcs = glob([
        "*.cc",
        "*.h",
    ]),
    copts = COPTS,
    visibility = ["//:__pkg__"],
    deps = [
        "//:lacuna",
        "@lacuna_env//:benchmark",
    ],
)
