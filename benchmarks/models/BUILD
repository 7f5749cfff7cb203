load("//tools:rules.bzl", "COPTS", "lacuna_program")

lacuna_program(
    name = "models",
    srcs = [
        "main.cc",
        "models.h",
    ],
    copts = COPTS + ["-O1"],
)
