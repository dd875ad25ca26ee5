"""Slurm host lists, each with its first host."""

HOST_LISTS = {
    "node": "node",
    "z9,b[001,003],c": "z9",
    "b[003,001]": "b003",
    "n[08-10]": "n08",
    "n[9-11],m1": "n9",
    "r[1-2]n[03-04]": "r1n03",
    "a[1-2]-ib.example.org b": "a1-ib.example.org",
    "10.0.0.[5-9]": "10.0.0.5",
    "n[1-999999999999]": "n1",
}
