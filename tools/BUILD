load(":rules.bzl", "LIBRARY_COPTS")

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

# Clang's precompiled headers hold the paths of the sandbox that made them, so it goes without.
config_setting(
    name = "precompile",
    define_values = {"precompile": "on"},
    flag_values = {"@bazel_tools//tools/cpp:compiler": "gcc"},
)

# Bazel has no rule for a precompiled header. This "object file" is one, made with all of the toolchain's options.
cc_library(
    name = "parsed",
    srcs = ["standard_library.cc"],
    copts = LIBRARY_COPTS + ["-xc++-header"],
    linkstatic = True,
    tags = ["manual"],
)

filegroup(
    name = "parsed_file",
    srcs = [":parsed"],
    output_group = "compilation_outputs",
    tags = ["manual"],
)

genrule(
    name = "standard_library",
    srcs = [
        "standard_library.cc",
        ":parsed_file",
    ],
    outs = [
        "standard_library.h",
        "standard_library.h.gch",
    ],
    cmd = "cp $(location standard_library.cc) $(location standard_library.h) && cp $(location :parsed_file) $(location standard_library.h.gch)",
    tags = ["manual"],
)
