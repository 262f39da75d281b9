# Bash reads this before a command that may export variables. As it exits, it writes them down for exports.py.
trap "{ /usr/bin/env -0 >|$TOOLCELL_EXPORTS || :; } 2>/dev/null" EXIT
unset BASH_ENV TOOLCELL_EXPORTS

# Activating a virtual environment also defines these two, which are not exported.
if [[ ${VIRTUAL_ENV-} ]]; then
    _OLD_VIRTUAL_PATH=${PATH/"$VIRTUAL_ENV/bin:"/}
    deactivate() {
        PATH=${PATH/"$VIRTUAL_ENV/bin:"/}
        unset VIRTUAL_ENV VIRTUAL_ENV_PROMPT _OLD_VIRTUAL_PATH
        unset -f deactivate
    }
fi
