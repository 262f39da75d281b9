# Bash reads this before a command that may export variables. As it exits, it writes them down for exports.py.
trap "{ /usr/bin/env -0 >|$TOOLCELL_EXPORTS || :; } 2>/dev/null" EXIT
unset BASH_ENV TOOLCELL_EXPORTS
