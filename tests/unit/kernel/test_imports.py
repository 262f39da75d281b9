def write(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)


def test_the_next_cell_gets_the_new_code_of_a_changed_module(kernel):
    write(
        kernel.workspace,
        {
            "shop/__init__.py": "",
            "shop/rates.py": "RATE = 1",
            "shop/prices.py": "from .rates import RATE\ndef price(): return RATE",
            "other.py": "state = []",
        },
    )
    kernel.print("import other, shop.prices\nfrom shop.prices import price\nother.state.append(1)")
    write(kernel.workspace, {"shop/rates.py": "RATE = 20"})

    result = kernel.run("price(), shop.prices.price(), shop.rates.RATE, other.state")
    assert result["stdout"] == "(20, 20, 20, [1])\n"
    assert "imported again" in result["stderr"]
    assert kernel.print("price()") == "20"


def test_a_module_that_changes_in_the_cell_that_imported_it_counts_too(kernel):
    kernel.print("!echo 'x = 1' > a.py\nimport a\n!echo 'x = 20' > a.py")
    assert kernel.run("a.x")["stdout"] == "20\n"


def test_a_module_that_no_longer_loads_does_not_stay_as_it_was_nor_stop_the_cell(kernel):
    write(kernel.workspace, {"a.py": "x = 1"})
    kernel.print("import a")
    write(kernel.workspace, {"a.py": "x = ("})

    result = kernel.run("!echo 'x = 2' > a.py")
    assert (result["exit_code"], result["variables"]) == (0, [])
    assert "SyntaxError" in result["stderr"]
    assert kernel.print("import a; a.x") == "2"


def test_what_is_installed_can_be_imported_at_once(kernel):
    write(kernel.home, {"project/editable.py": "x = 2"})
    assert kernel.run("import fresh")["exit_code"] == 1
    install = f"mkdir -p {kernel.site}; cd {kernel.site}; echo x = 1 > fresh.py; echo ~/project > project.pth"
    assert (
        kernel.print(f"import os; os.system({install!r})\nimport fresh, editable\nfresh.x, editable.x")
        == "(1, 2)"
    )


def test_another_version_of_an_imported_package_asks_for_one_restart(kernel):
    kernel.print("import dateutil; x = 1")
    write(kernel.site, {"unrelated.py": ""})
    assert kernel.print("x") == "1"
    write(kernel.site, {"dateutil/__init__.py": ""})

    assert kernel.run("x = 2") == {"exit_code": 0, "restart": True, "stdout": "", "stderr": ""}
    assert kernel.print("x") == "1"


def test_a_kernel_that_started_after_the_install_asks_for_no_restart(kernel):
    write(kernel.site, {"dateutil/__init__.py": ""})
    kernel.stop()
    kernel.start()

    result = kernel.run("1")
    assert result["stdout"] == "1\n" and "The kernel itself uses dateutil" in result["stderr"]


def test_an_upgrade_within_a_cell_is_reported_and_restarts_before_the_next(kernel):
    write(kernel.site, {"library.py": "version = 1"})
    kernel.print("import library")

    result = kernel.run(f"!cd {kernel.site}; echo 'version = 20' > new; mv new library.py")
    assert "library had been imported before this install" in result["stderr"]
    assert kernel.run("library.version")["restart"]
    assert kernel.sleep_and_wake() == []
    assert kernel.print("library.version") == "20"


def test_a_package_of_the_kernels_own_is_reported_and_causes_no_restart(kernel):
    kernel.print("1")
    write(kernel.site, {"traitlets/__init__.py": ""})

    result = kernel.run("1")
    assert result["stdout"] == "1\n" and "The kernel itself uses traitlets" in result["stderr"]
    assert kernel.print("1") == "1"


def test_a_workspace_module_with_the_name_of_an_imported_package_asks_for_one_restart(kernel):
    kernel.print("import dateutil")
    write(kernel.workspace, {"dateutil/__init__.py": "", "mine.py": ""})

    assert kernel.print("import mine\nimport os") == ""
    assert kernel.run("from dateutil import parser")["restart"]
    assert "restart" not in kernel.run("from dateutil import parser")
