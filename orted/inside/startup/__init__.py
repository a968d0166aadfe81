"""The two ways in which rank_hook.py gets into a rank's interpreter: see system/hooking.py."""
