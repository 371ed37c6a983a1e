"""What setup.cfg cannot express: packages from three source roots, and a .pth file at the top of site-packages."""

from setuptools import find_namespace_packages, setup
from setuptools.command.build_py import build_py


class BuildWithPth(build_py):
    def run(self) -> None:
        super().run()
        install = self.get_finalized_command("install")
        target_directory = install.install_lib if self.editable_mode else self.build_lib
        self.copy_file("mmdet_wsal_ops.pth", target_directory)


library_packages = find_namespace_packages(include=["mmdet_wsal", "mmdet_wsal.*"], exclude=["*.__pycache__"])
setup(
    packages=[*library_packages, "mmdet_wsal_configs", "mmdet_wsal_configs._base_", "wsal_cli"],
    cmdclass={"build_py": BuildWithPth},
)
