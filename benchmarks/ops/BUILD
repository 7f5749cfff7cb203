load("//tools:rules.bzl", "COPTS", "lacuna_program")

lacuna_program(
    name = "ops",
    srcs = [
        "main.cc",
        "table.h",
    ],
    copts = COPTS + ["-O1"],
)

sh_test(
    name = "every_op_is_timed_test",
    size = "small",
    srcs = ["every_op_is_timed_test.sh"],
    data = [
        "table.h",
        "//ops:public_headers",
        "//sparse:public_headers",
    ],
)
