cc_binary(
    name = "starter",
    srcs = ["main.cc"],
    copts = ["-std=c++20"],
    deps = ["@lacuna"],
)
