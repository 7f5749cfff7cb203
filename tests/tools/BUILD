load("//tools:rules.bzl", "COPTS")

# For checks against other programs' readers.
cc_binary(
    name = "read_any",
    testonly = True,
    srcs = ["read_any.cc"],
    copts = COPTS + ["-O0"],
    deps = ["//:lacuna"],
)
