load("//tools:rules.bzl", "COPTS")

# They spend their time in the library, and a student compiles them often.
EXERCISE_COPTS = COPTS + ["-O0"]

cc_library(
    name = "marks",
    srcs = ["marks.cc"],
    hdrs = ["exercises.h"],
    copts = EXERCISE_COPTS,
    deps = [
        "//:lacuna",
        "@lacuna_env//:gtest",
    ],
    alwayslink = True,
)

cc_binary(
    name = "yours",
    srcs = glob(["*_*.cc"]),
    copts = EXERCISE_COPTS,
    deps = [":marks"],
)

sh_binary(
    name = "score",
    srcs = ["score.sh"],
    args = ["$(location :yours)"],
    data = [":yours"],
)

cc_binary(
    name = "solved",
    srcs = glob(["solutions/*.cc"]),
    copts = EXERCISE_COPTS,
    deps = [":marks"],
)

sh_test(
    name = "solutions_test",
    srcs = ["score.sh"],
    args = ["$(location :solved)"],
    data = [":solved"],
)

# It is manual because it fails once a student has begun. .ci/run names it.
sh_test(
    name = "stubs_test",
    srcs = ["stubs_test.sh"],
    data = [
        "3_bugs.cc",
        "score.sh",
        ":yours",
    ],
    tags = ["manual"],
)
