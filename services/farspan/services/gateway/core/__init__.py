"""The request pipeline that both front ends share."""
