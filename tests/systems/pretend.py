"""Makes a Linux process look like another system. A `sitecustomize` calls it, so that spawned workers do too.

Names are hidden from lightning_data alone: Python and torch need them here, and have other ways on the real system.
"""

import builtins
import multiprocessing
import sys
from importlib.machinery import PathFinder
from types import ModuleType

_LINUX_ONLY = {
    "os": "sched_getaffinity sched_setaffinity memfd_create pidfd_open eventfd pipe2 posix_fadvise posix_fallocate"
    " waitid O_TMPFILE O_DIRECT O_PATH",
    "select": "epoll",
    "socket": "SO_PEERCRED SOCK_CLOEXEC MSG_NOSIGNAL",
    "signal": "SIGRTMIN SIGPWR pidfd_send_signal sigtimedwait sigwaitinfo",
    "mmap": "MAP_POPULATE MADV_HUGEPAGE MADV_DONTFORK",
}
_UNIX_ONLY = {
    "os": "fork register_at_fork getuid geteuid getpgid killpg setsid nice getpriority setpriority PRIO_PROCESS pread"
    " pwrite fchmod sysconf uname wait P_ALL WEXITED WNOHANG WNOWAIT O_ACCMODE O_CLOEXEC O_NOFOLLOW O_NONBLOCK",
    "select": "poll POLLIN",
    "socket": "AF_UNIX SCM_RIGHTS MSG_DONTWAIT send_fds recv_fds",
    "signal": "SIGKILL SIGURG SIGUSR1 SIGUSR2 SIGCHLD SIGHUP SIGALRM SIGPIPE SIGQUIT SIGSTOP SIGCONT SIG_BLOCK alarm"
    " setitimer siginterrupt pthread_kill pthread_sigmask",
    "mmap": "MAP_SHARED MAP_PRIVATE MAP_ANONYMOUS PROT_READ PROT_WRITE",
    "multiprocessing.reduction": "DupFd sendfds recvfds",
}
_LINUX_FOLDERS = ("/proc", "/sys", "/dev/shm")
_UNIX_MODULES = {"fcntl", "resource", "pwd", "grp", "termios", "multiprocessing.popen_fork"}


class _Without(ModuleType):
    def __init__(self, module, hidden, platform):
        super().__init__(module.__name__)
        vars(self).update(_module=module, _hidden=hidden, _platform=platform)

    def __getattribute__(self, name):
        own = object.__getattribute__(self, "__dict__")
        if name == "__dict__":
            return own
        module, hidden, platform = own["_module"], own["_hidden"], own["_platform"]
        if name in hidden.get(module.__name__, ()):
            raise AttributeError(f"module {module.__name__!r} has no attribute {name!r} on {platform}")
        if module is sys and name == "platform":
            return platform
        value = getattr(module, name)
        return (
            _Without(value, hidden, platform) if isinstance(value, ModuleType) and value.__name__ in hidden else value
        )


def _is_ours(namespace):
    return (namespace or {}).get("__name__", "").partition(".")[0] == "lightning_data"


def _pretend(platform, tables, modules):
    hidden = {"sys": [], "multiprocessing": []}
    for table in tables:
        for module, names in table.items():
            hidden.setdefault(module, []).extend(names.split())
    real_import = builtins.__import__

    def importing(name, globals=None, locals=None, fromlist=(), level=0):
        module = real_import(name, globals, locals, fromlist, level)
        if not _is_ours(globals):
            return module
        if name in modules:
            raise ModuleNotFoundError(f"No module named {name!r} on {platform}")
        return _Without(module, hidden, platform) if module.__name__ in hidden else module

    def refuse(event, arguments):
        if event in ("open", "os.listdir", "os.scandir") and str(arguments[0]).startswith(_LINUX_FOLDERS):
            caller = sys._getframe(1)
            while caller.f_globals.get("__name__", "").startswith("pathlib"):
                caller = caller.f_back
            if _is_ours(caller.f_globals):
                raise FileNotFoundError(arguments[0])
        elif event == "os.fork":
            raise OSError(f"{platform} does not fork by default")
        elif event == "socket.__new__" and arguments[1:3] == (1, 5):
            raise OSError(f"{platform} has no AF_UNIX sockets of type SOCK_SEQPACKET")
        elif event == "ctypes.dlsym" and arguments[1] in ("memfd_create", "malloc_trim"):
            raise AttributeError(arguments[1])

    builtins.__import__ = importing
    sys.addaudithook(refuse)
    multiprocessing.set_start_method("spawn")


def _share_tensors_by_name():
    import torch.multiprocessing

    torch.multiprocessing.set_sharing_strategy("file_system")


def macos():
    _pretend("darwin", [_LINUX_ONLY], ())
    _share_tensors_by_name()


def windows():
    _pretend("win32", [_LINUX_ONLY, _UNIX_ONLY], _UNIX_MODULES)
    _share_tensors_by_name()
    for method in ("fork", "forkserver"):
        del multiprocessing.context._concrete_contexts[method]


class _WithoutC10d:
    """Takes away what `USE_DISTRIBUTED=0` does not compile, before torch's own Python code looks for it."""

    @staticmethod
    def find_spec(name, path, target=None):
        if name == "torch.distributed":
            compiled = sys.modules["torch._C"]
            for init in ("_c10d_init", "_rpc_init", "_dist_autograd_init", "_faulty_agent_init"):
                vars(compiled).pop(init, None)
            return PathFinder.find_spec(name, path)


def torch_without_distributed():
    sys.meta_path.insert(0, _WithoutC10d)
