"""The warm process of --preload: a user's interpreter that has imported modules, and forks.

    daemon ── warm process      imports once, and forks a shepherd for each job (process.py)
           └─ shepherd ── ranks are forked from it (forking.py), and start afresh (rebirth.py)

orted/node/preloading.py is the daemon's side. All here runs in any Python from 3.8 on, under a
package name that cannot shadow a module of the user's.
"""
