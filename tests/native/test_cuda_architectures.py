"""The build accepts the values of TORCH_CUDA_ARCH_LIST that torch accepts."""

import pytest

from tests.commands import ROOT, run


def convert_architectures(torch_list, directory):
    script_path, result_path = directory / "convert.cmake", directory / "result.txt"
    script_path.write_text(
        'include("${MODULE}")\ncuda_architectures("${TORCH_LIST}" result)\nfile(WRITE "${RESULT}" "${result}")\n'
    )
    settings = {"MODULE": ROOT / "csrc/cuda/architectures.cmake", "TORCH_LIST": torch_list, "RESULT": result_path}
    run("cmake", *(f"-D{name}={value}" for name, value in settings.items()), "-P", script_path)
    return result_path.read_text()


@pytest.mark.parametrize(
    ("torch_list", "expected"),
    [
        ("", "75-real;80-real;90-real;90-virtual"),
        ("8.0;9.0a+PTX", "80-real;90a-real;90a-virtual"),
        ("Ampere", "80-real;86-real;86-virtual"),
        ("Ampere+Tegra 12.0;Hopper 9.0", "87-real;120-real;90-real;90-virtual"),
        ("native", "native"),
    ],
)
def test_architecture_lists(torch_list, expected, tmp_path):
    assert convert_architectures(torch_list, tmp_path) == expected


def test_unknown_architecture_is_named_in_the_error(tmp_path):
    with pytest.raises(AssertionError, match="'Hooper'"):
        convert_architectures("8.0 Hooper", tmp_path)
