import signal

import pytest

from anybit.cli import main


@pytest.fixture
def anybit(capsys):
    """Runs a command in this process. Returns stdout, or stderr if it must fail."""
    from transformers.utils import logging

    def run(*arguments, fails=False):
        capsys.readouterr()
        assert main([str(each) for each in arguments]) == fails
        out, err = capsys.readouterr()
        assert not (fails and out)
        return err if fails else out

    verbosity, handler = logging.get_verbosity(), signal.getsignal(signal.SIGTERM)
    logging.set_verbosity_error()  # the command does this once in a process
    yield run
    logging.set_verbosity(verbosity)
    signal.signal(signal.SIGTERM, handler)
