"""Compiles the extension with torch's own builder, which knows the flags that each build of torch needs.

It runs as a program of its own, in an empty folder, since setuptools takes over the process that calls it.
"""

from pathlib import Path

if __name__ == "__main__":
    from setuptools import setup
    from torch.utils.cpp_extension import BuildExtension, CppExtension

    flags = ["-O3", "-fno-plt", "-g0", "-w", "-fvisibility=hidden", "-std=c++20", "-DAT_PER_OPERATOR_HEADERS"]
    source = str(Path(__file__).with_name("module.cpp"))
    setup(
        ext_modules=[CppExtension("abreast_extension", [source], extra_compile_args=flags)],
        cmdclass={"build_ext": BuildExtension.with_options(use_ninja=False)},
        script_args=["build_ext", "--build-lib", "."],
    )
