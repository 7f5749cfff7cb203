package(default_visibility = ["//visibility:public"])

exports_files(glob(["*.sh"]) + ["exports.map"])

filegroup(
    name = "package",
    srcs = glob(["package/*"]),
)

config_setting(
    name = "cuda",
    define_values = {"cuda": "on"},
)

config_setting(
    name = "hopper",
    define_values = {"architectures": "hopper"},
)

config_setting(
    name = "strict",
    define_values = {"warnings": "errors"},
)
