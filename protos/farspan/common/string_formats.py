"""The values of JSON Schema's `format` that are enforced, as regular expressions that match a whole string."""

_MONTH_DAY = "(?:(?:0[1-9]|1[0-2])-(?:0[1-9]|1[0-9]|2[0-8])|(?:0[13-9]|1[0-2])-(?:29|30)|(?:0[13578]|1[02])-31)"
_BY_FOUR = "(?:0[48]|[2468][048]|[13579][26])"
_DATE = f"(?:[0-9]{{4}}-{_MONTH_DAY}|(?:[0-9]{{2}}{_BY_FOUR}|(?:00|{_BY_FOUR})00)-02-29)"
_CLOCK = "(?:[01][0-9]|2[0-3]):[0-5][0-9]"
_TIME = rf"{_CLOCK}:(?:[0-5][0-9]|60)(?:\.[0-9]+)?(?:[Zz]|[-+]{_CLOCK})"
_HOURS = r"T(?:[0-9]+H(?:[0-9]+M)?(?:[0-9]+(?:\.[0-9]+)?S)?|[0-9]+M(?:[0-9]+(?:\.[0-9]+)?S)?|[0-9]+(?:\.[0-9]+)?S)"
_DAYS = "(?:[0-9]+Y(?:[0-9]+M)?(?:[0-9]+D)?|[0-9]+M(?:[0-9]+D)?|[0-9]+D)"

_HEX = "[0-9a-fA-F]"
_OCTET = "(?:25[0-5]|2[0-4][0-9]|1[0-9][0-9]|[1-9]?[0-9])"
_IPV4 = rf"{_OCTET}(?:\.{_OCTET}){{3}}"
_GROUP = f"{_HEX}{{1,4}}"
_LABEL = "[a-zA-Z0-9](?:[-a-zA-Z0-9]{0,61}[a-zA-Z0-9])?"
_HOST = rf"{_LABEL}(?:\.{_LABEL})*"
_ATOM = "[-a-zA-Z0-9!#$%&'*+/=?^_`{|}~]+"

_URI_CHAR = f"(?:[-a-zA-Z0-9._~!$&'()*+,;=:@/?]|%{_HEX}{{2}})"
_URI_REST = rf"(?://(?:[-a-zA-Z0-9._~:%]*@)?\[[0-9a-fA-F:.]+\])?{_URI_CHAR}*(?:#{_URI_CHAR}*)?"
_SCHEME = "[a-zA-Z][-a-zA-Z0-9+.]*:"
_POINTER = "(?:/(?:[^~/]|~[01])*)*"


def _ipv6() -> str:
    """Eight groups, or fewer around "::". The last two may be an IPv4 address."""
    forms = [f"(?:{_GROUP}:){{6}}(?:{_GROUP}:{_GROUP}|{_IPV4})"]
    for before in range(8):
        room = 7 - before
        tails = [f"(?:{_GROUP}:){{0,{room - 1}}}{_GROUP}"] if room else []
        tails += [f"(?:{_GROUP}:){{0,{room - 2}}}{_IPV4}"] if room > 1 else []
        head = f"(?:{_GROUP}:){{{before}}}:" if before else "::"
        forms.append(f"{head}(?:{'|'.join(tails)})?" if tails else head)
    return "|".join(forms)


STRING_FORMATS = {
    "date": _DATE,
    "time": _TIME,
    "date-time": f"{_DATE}[Tt]{_TIME}",
    "duration": f"P(?:{_DAYS}(?:{_HOURS})?|{_HOURS}|[0-9]+W)",
    "email": rf'(?:{_ATOM}(?:\.{_ATOM})*|"(?:[ !#-\[\]-~]|\\[ -~])*")@(?:{_HOST}|\[[0-9a-zA-Z:.]+\])',
    "hostname": rf"{_HOST}\.?",
    "ipv4": _IPV4,
    "ipv6": _ipv6(),
    "uuid": f"{_HEX}{{8}}(?:-{_HEX}{{4}}){{3}}-{_HEX}{{12}}",
    "uri": _SCHEME + _URI_REST,
    "uri-reference": f"(?:{_SCHEME})?{_URI_REST}",
    "uri-template": r'(?:[^\x00-\x20"<>\\^`{|}]|\{[-+#./;?&=,!@|*:%_a-zA-Z0-9]+\})*',
    "json-pointer": _POINTER,
    "relative-json-pointer": f"(?:0|[1-9][0-9]*)(?:#|{_POINTER})",
}
